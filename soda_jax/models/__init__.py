"""The `Backbone` protocol, its implementations, and the heads that losses add to one."""
