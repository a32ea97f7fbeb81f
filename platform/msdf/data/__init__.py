"""From the user's files to checked splits. Start at `corpus.load_corpus`.

read:    sources -> formats -> input_file, delimited, grid; each gives a `table.Table`
columns: columns picks them, and rows reads them
targets: the task reads the label column, with labels for classes
split:   splitting, with duplicates, stratified and times
"""
