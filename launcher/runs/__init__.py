"""What tasks share: a run's files, its rows and their resuming, its model, report and trace."""
