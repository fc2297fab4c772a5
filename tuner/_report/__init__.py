"""Shows a result: terminal, HTML, CSV, optuna-dashboard and MLflow."""
