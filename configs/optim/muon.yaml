# Muon for the matrices inside the blocks, AdamW for the rest.
name: muon
lr: 0.01
