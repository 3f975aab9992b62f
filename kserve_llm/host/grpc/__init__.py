"""The gRPC port: V2, the health service, and the limits on both."""
