"""A posterior as a pure function of its model's inputs."""
