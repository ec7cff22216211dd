"""From a header and a description of the hardware to a mapping, and to what each rank will hold."""
