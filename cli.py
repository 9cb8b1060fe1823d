"""The command line from a checkout; installed, it is the `captioner` script."""

from pipelines.commands import main

if __name__ == "__main__":
    main()
