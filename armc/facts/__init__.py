"""The report and the record as typed data, which every stage may fill in. The views of it are in `report`."""
