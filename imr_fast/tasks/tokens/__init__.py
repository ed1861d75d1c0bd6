"""Classes with no known rules, and the token folders that hold any grid."""
