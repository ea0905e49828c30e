"""Training: a graph's step as one more graph, and the policies that steer its loss scale."""
