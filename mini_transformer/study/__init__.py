"""An ablation: its arms, how they are run, and what may be concluded."""
