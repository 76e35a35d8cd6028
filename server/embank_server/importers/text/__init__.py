"""CSV, TSV, word2vec and GloVe files."""
