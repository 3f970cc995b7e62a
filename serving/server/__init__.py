"""A development server that implements the gRPC API of TensorFlow Serving."""
