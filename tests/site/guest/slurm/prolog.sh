#!/bin/sh
# The site's own prolog, which slurmctld hands to the node.
echo "$SLURM_JOB_ID" >>/var/log/site-prolog.log
