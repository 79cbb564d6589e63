hub: Salesforce/wikitext
subset: wikitext-103-raw-v1
lines: true
