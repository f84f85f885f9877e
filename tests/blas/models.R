# models.R SIZE: fits models and decomposes matrices. The first run saves the results, and a later run compares its own.
n <- as.integer(commandArgs(TRUE))
set.seed(2026)
x <- matrix(rnorm(10 * n * n), 10 * n)
y <- drop(x %*% rep(1 / sqrt(n), n)) + rnorm(10 * n)
square <- x[1:n, ]
group <- factor(sample(8, 10 * n, TRUE))
near <- function(distance) cbind(x[, 1], x[, 1] + distance * rev(y), x[, -1])
fit <- function(design, response = y) lm.fit(design, response)[c("coefficients", "residuals", "effects", "rank", "qr")]
unsigned <- function(parts) lapply(parts, abs)

results <- list(
  # The GPU takes these eight, and each step of glm.
  lm = fit(x),
  responses = fit(x, cbind(y, rev(y))),
  scaled = fit(x * rep(10^seq(-20, 20, length.out = n), each = 10 * n)),
  close = fit(near(1e-4))[-5],
  factors = { model <- lm(y ~ x + group); list(summary(model)$coefficients, anova(model), hatvalues(model)) },
  qr = unclass(qr(x)),
  square = unclass(qr(square)),
  solved = qr.solve(square, y[1:n]),
  glm = coef(glm.fit(x[, 1:5], y > 0, family = binomial())),
  # R might pivot these five, or reflects a column that LAPACK does not.
  aliased = fit(near(0)),
  under = fit(near(5e-8))[c("rank", "qr")],
  over = fit(near(2e-7))[c("rank", "qr")],
  tolerance = unclass(qr(near(1e-4), tol = 1e-3)),
  triangular = unclass(qr(diag(n) + upper.tri(square) / n)),
  wide = unclass(qr(t(x))),
  eigen = unsigned(eigen(square + t(square), symmetric = TRUE)),
  general = sort(Mod(eigen(square)$values)),
  svd = unsigned(svd(t(x))),
  prcomp = unsigned(prcomp(x)[c("sdev", "rotation", "x")])
)
if (!file.exists("models.rds")) saveRDS(results, "models.rds")
stopifnot(all.equal(results, readRDS("models.rds"), tolerance = 1e-8))
