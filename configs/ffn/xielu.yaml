# arXiv 2411.13010, with two learned slopes.
name: xielu
