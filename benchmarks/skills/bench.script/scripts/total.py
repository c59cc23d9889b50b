import argparse
import csv
import json
import sys

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--column")
    column = parser.parse_args().column
    print(json.dumps({"total": sum(int(row[column]) for row in csv.DictReader(sys.stdin))}))
