hub: Salesforce/wikitext
subset: wikitext-2-raw-v1
lines: true
