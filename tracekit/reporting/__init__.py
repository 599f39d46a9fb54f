"""Results for people who do not run tracekit: pages, workbooks and terminal text."""
