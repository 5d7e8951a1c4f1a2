"""`autotune run`: from the profile, through trials and their confirmation, to plan.json. See docs/search.md."""
