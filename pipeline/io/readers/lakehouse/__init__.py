"""Delta and Iceberg tables, as the data files of one snapshot."""
