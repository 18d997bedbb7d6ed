"""The operations of the estimators: training steps, prediction and the scaling of rows."""
