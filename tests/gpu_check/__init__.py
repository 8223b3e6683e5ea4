"""`make gpu-check`: all that needs a GPU, in under ten minutes, into one report. It installs and downloads nothing."""
