"""report.html and its figures. The only part of `analysis` that imports Matplotlib."""
