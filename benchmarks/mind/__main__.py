import sys

from memops import siblings

if __name__ == "__main__":
    sys.exit(siblings.load("benchmarks.mind.cli").main())
