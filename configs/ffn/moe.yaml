# The top k of several experts, each any other variant.
name: moe
expert: swiglu
experts: 4
top_k: 2
balance: 0.001
