# Fits ridge regressions and prints their mean error. A job for `gpuwhy blas`.
# usage: Rscript ridge.R COLUMNS [FITS]
given <- as.integer(commandArgs(TRUE))
columns <- given[1]
fits <- if (length(given) > 1) given[2] else 10
set.seed(1)
x <- matrix(runif(2 * columns^2, -1, 1), ncol = columns)
y <- x %*% rep(1, columns)
errors <- sapply(seq_len(fits), function(penalty) {
  weights <- solve(crossprod(x) + diag(penalty, columns), crossprod(x, y))
  mean((weights - 1)^2)
})
cat(sprintf("mean error %.6g\n", mean(errors)))
