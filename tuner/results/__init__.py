"""The results of experiments: ranking, tables, exports, and the management of stored ones."""
