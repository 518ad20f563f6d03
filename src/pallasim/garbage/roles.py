"""What garbage can decide, as findings word it."""

ADDRESS = "an address"
AMOUNT = "an amount to signal or await"
BRANCH = "a branch"
LOOP_BOUND = "a loop's bound"
LOOP_CONDITION = "a loop's condition"
