"""The command line, the `kserve.Model` and the app: starting, serving and draining."""
