# statistics.R ORDER REPEATS: prints each decomposition's name and times, and stops at a wrong result.
arguments <- as.integer(commandArgs(TRUE))
n <- arguments[1]
set.seed(2026)
a <- matrix(rnorm(n * n), n)
symmetric <- a + t(a)
tall <- matrix(rnorm(4 * n * n), 20 * n)
y <- rnorm(20 * n)
x <- rnorm(n)

source(file.path(dirname(sub("--file=", "", grep("[.]R$", commandArgs(), value = TRUE))), "timed.R"))

timed("eigen", function() eigen(symmetric, symmetric = TRUE), function(r) near(symmetric %*% (r$vectors %*% x), r$vectors %*% (r$values * x)))
timed("svd", function() svd(a), function(r) near(a %*% (r$v %*% x), r$u %*% (r$d * x)))
timed("prcomp", function() prcomp(tall), function(r) near(sd(r$x[, 7]), r$sdev[7]))
timed("lm.fit", function() lm.fit(tall, y), function(r) near(tall %*% r$coefficients + r$residuals, y))
timed("qr", function() qr(a), function(r) near(qr.coef(r, a %*% x), x))
timed("qr(LAPACK)", function() qr(a, LAPACK = TRUE), function(r) near(qr.coef(r, a %*% x), x))
