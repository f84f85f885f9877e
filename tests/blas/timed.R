# Helpers for a script whose second argument is the number of repeats.
near <- function(one, other) isTRUE(all.equal(drop(one), drop(other), tolerance = 1e-7, check.attributes = FALSE))
timed <- function(name, operation, is_right) {
  seconds <- numeric()
  for (turn in seq_len(arguments[2])) {
    result <- NULL
    gc()
    seconds[turn] <- system.time(result <- operation(), FALSE)[["elapsed"]]
  }
  stopifnot(is_right(result))
  cat(name, seconds, "\n")
}
