objective: simple
