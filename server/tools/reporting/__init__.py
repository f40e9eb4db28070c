"""Tables, plots and files for the results of the measurement tools."""
