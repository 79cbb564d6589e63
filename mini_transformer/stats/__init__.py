"""The method: tuning, looks, intervals and verdicts. It needs neither torch nor folders."""
