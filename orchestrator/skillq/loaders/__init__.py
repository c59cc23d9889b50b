"""Load skills and workflows from directories, archives and Python modules."""
