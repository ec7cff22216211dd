"""A rank's side of training an adapter: its passes, their schedule, and the state that the optimizer keeps."""
