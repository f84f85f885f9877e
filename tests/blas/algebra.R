# algebra.R SIZE REPEATS: prints each operation's name and times, and stops at a wrong result.
arguments <- as.integer(commandArgs(TRUE))
n <- arguments[1]
set.seed(2026)
a <- matrix(runif(n * n, -1, 1), n)
b <- a[n:1, ]
x <- runif(n)
positive <- (a + t(a)) / n
diag(positive) <- 3
triangle <- positive
triangle[lower.tri(triangle)] <- 0

source(file.path(dirname(sub("--file=", "", grep("[.]R$", commandArgs(), value = TRUE))), "timed.R"))

# The checks multiply by a vector, which is never offloaded.
timed("%*%", function() a %*% b, function(r) near(r %*% x, a %*% (b %*% x)))
timed("crossprod", function() crossprod(a), function(r) near(r %*% x, crossprod(a, a %*% x)))
timed("solve", function() solve(a), function(r) near(a %*% (r %*% x), x))
triangle <- triangle[sample(n), ]
timed("determinant", function() determinant(triangle), function(r) near(c(r$modulus), n * log(3)))
timed("chol", function() chol(positive), function(r) near(crossprod(r, r %*% x), positive %*% x))
