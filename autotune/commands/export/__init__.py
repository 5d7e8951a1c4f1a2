"""`autotune export`: the best plan that another trainer can express, in that trainer's own terms."""
