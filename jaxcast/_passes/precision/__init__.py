"""Running a function in a wider or a narrower arithmetic than it was written in."""
