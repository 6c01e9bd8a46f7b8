depth: 3
convolutions: [19, 19]  # wide enough to reach the rows above and below
