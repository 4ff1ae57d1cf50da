"""The version of dsir, which every run records."""

VERSION = "0.1.0"
