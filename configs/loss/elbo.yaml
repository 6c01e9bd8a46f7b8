objective: elbo
