"""What the filter saves and what it takes: ./run bench --help"""
