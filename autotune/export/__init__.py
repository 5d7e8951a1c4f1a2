"""The best plan that another trainer can express, in that trainer's own terms. See docs/export.md."""
