# The control for the FFN itself: attention only.
name: none
