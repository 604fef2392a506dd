"""What a developer adds to a pipeline of their own: the loss, the metrics, the handlers and the samplers."""
