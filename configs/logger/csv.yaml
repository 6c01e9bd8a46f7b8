# metrics.csv is always written. This choice adds nothing to it.
{}
