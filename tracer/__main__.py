import sys

from shapetrace.cli import program

if __name__ == "__main__":
    sys.exit(program())
