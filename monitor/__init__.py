"""The metrics log and its consumers: the terminal, the web page, TensorBoard and Ray's gauges."""
