"""Pipeline schedules: their idle time, their race with torch's, and the cost model's error on them."""
