"""`trunkline batch`: answers a file of requests, in the order that computes shared prefixes once."""
