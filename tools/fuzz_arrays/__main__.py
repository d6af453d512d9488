import sys

from tools.fuzz_arrays.command import main

if __name__ == "__main__":
    sys.exit(main())
