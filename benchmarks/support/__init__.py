"""What the benchmarks share: workloads, a load generator, servers and peers, the limits of the machine, the chart."""
